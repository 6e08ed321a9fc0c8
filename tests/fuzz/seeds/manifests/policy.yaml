apiVersion: rhumb.dev/v1alpha1
kind: OutboundPolicy
metadata: {name: on-prem}
spec:
  podSelector: {matchLabels: {a: b}, matchExpressions: [{key: c, operator: In, values: [d]}]}
  exclude:
    - cidr: 10.0.121.0/24
      except: [10.0.121.8/29]
  externalDomains: [onprem]
