steps:
  - apply:
      apiVersion: copies.windvane.dev/v1alpha1
      kind: DataPool
      metadata: {name: storm}
      # Otherwise the scheduler chooses a node by chance, and that shows in many objects.
      spec: {size: 1Gi, pods: {nodeSelector: {kubernetes.io/hostname: node-1}}}
  - apply:
      apiVersion: copies.windvane.dev/v1alpha1
      kind: DataImage
      metadata: {name: cache}
      spec: {engine: valkey, pool: storm, source: {script: SET sealed 1}}
  - apply: {apiVersion: copies.windvane.dev/v1alpha1, kind: DataContainer, metadata: {name: mine}, spec: {image: cache}}
  - wait: {kind: DataContainer, name: mine, condition: Ready}
  - apply: {apiVersion: copies.windvane.dev/v1alpha1, kind: DataRevision, metadata: {name: one}, spec: {container: mine}}
  - wait: {kind: DataRevision, name: one, condition: Ready}
  - apply: {apiVersion: copies.windvane.dev/v1alpha1, kind: DataReset, metadata: {name: back}, spec: {container: mine}}
  - wait: {kind: DataReset, name: back, condition: Ready}
  - patch: {kind: DataRevision, name: one, with: {spec: {note: the first}}}
  - apply: {apiVersion: copies.windvane.dev/v1alpha1, kind: DataReset, metadata: {name: again}, spec: {container: mine, revision: one}}
  - wait: {kind: DataReset, name: again, condition: Ready}
  - delete: {kind: DataContainer, name: mine}
  - delete: {kind: DataImage, name: cache}
  - delete: {kind: DataPool, name: storm}
