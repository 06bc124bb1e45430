steps:
  - apply: samples/hosted-cluster.yaml
  - wait: {kind: HostedCluster, name: team-a, condition: Ready}
  - patch: {kind: HostedCluster, name: team-a, with: {spec: {hibernate: true}}}
  - wait: {kind: HostedCluster, name: team-a, condition: Hibernating}
  - patch: {kind: HostedCluster, name: team-a, with: {spec: {hibernate: false}}}
  - wait: {kind: HostedCluster, name: team-a, condition: Ready}
  - delete: {kind: HostedCluster, name: team-a}
  - wait: {kind: HostedCluster, name: team-a, gone: true}
exempt:
  - {kind: Secret, name: hosted-team-a/keys, from: [child-deleted, child-edited], why: lost keys are never silently made anew}
  - {kind: Namespace, from: [child-deleted], why: it has the keys and the data}
  - kind: Service
    name: hosted-team-a/kube-apiserver
    from: [restore]
    why: a restored Service has a new cluster IP, so it is created again with the one that the nodes know
alone: true
