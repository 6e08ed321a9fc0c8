kind: List
items:
- {kind: Service, metadata: &m {name: a}, spec: {clusterIP: 10.0.0.1, sessionAffinity: ClientIP, ports: [{name: http, port: 80}]}}
- {kind: EndpointSlice, metadata: *m, addressType: IPv4, ports: [{port: 80}], endpoints: [{addresses: [10.1.0.1]}]}
---
{kind: Pod, metadata: {name: p, uid: u}, spec: {nodeName: n}, status: {phase: Running, podIP: 10.1.0.1}}
