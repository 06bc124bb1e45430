steps:
  - apply: samples/postgresql.yaml
  - wait: {kind: postgresql, name: shop, condition: Ready}
  - patch:
      kind: postgresql
      name: shop
      with:
        metadata: {annotations: {postgres.windvane.dev/switchover: shop-1, postgres.windvane.dev/when-deleted: Delete}}
        spec: {users: {reports: [createdb]}}
  - wait: {kind: postgresql, name: shop, matches: {status: {primary: shop-1, PostgresClusterStatus: Running}}}
exempt:
  - {kind: ConfigMap, name: "*.ledger.*", field: data, why: it counts its changes and names copies by chance}
patience: 120s
