nonMasqueradeCIDRs:
  - 10.0.0.0/8
masqLinkLocal: true
