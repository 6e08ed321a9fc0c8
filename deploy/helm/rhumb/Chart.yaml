apiVersion: v2
name: rhumb
description: A service mesh without sidecars, for clusters whose Service range overlaps the company network
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"
annotations:
  licenses: Apache-2.0
