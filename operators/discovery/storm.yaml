# For the controller of Bindings alone, which asks only that its webhook configuration exists.
setup:
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingWebhookConfiguration
    metadata: {name: bindingreviews.discovery.windvane.dev}
  - {apiVersion: v1, kind: Secret, metadata: {name: login}, stringData: {password: first}}
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: app}
    spec:
      selector: {matchLabels: {app: app}}
      template:
        metadata: {labels: {app: app}}
        spec: {containers: [{name: app, image: "app:1"}]}
steps:
  - apply: &binding
      apiVersion: discovery.windvane.dev/v1alpha1
      kind: Binding
      metadata: {name: login}
      spec:
        source: {apiVersion: v1, kind: Secret, name: login}
        workload: {name: app}
        env: {PASSWORD: password}
  - wait: {kind: Binding, name: login, condition: Ready}
  - patch: {kind: Secret, name: login, with: {stringData: {password: second}}}
  - patch: {kind: Binding, name: login, with: {spec: {files: false}}}
  - delete: {kind: Binding, name: login}
  - apply: *binding
exempt:
  - {kind: Binding, field: status.admission.generation, from: [restore, orphan], why: a new object counts from 1}
