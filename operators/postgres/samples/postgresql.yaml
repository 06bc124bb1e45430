apiVersion: acid.zalan.do/v1
kind: postgresql
metadata: {name: shop}
spec:
  teamId: sales
  numberOfInstances: 2
  postgresql: {version: "18"}
  volume: {size: 1Gi}
  users:
    shop_app: []
  databases:
    orders: shop_app
