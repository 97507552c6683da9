apiVersion: v2
name: edge-kube-proxy
description: A small drop-in replacement for kube-proxy, for boards with vendor kernels and bad links
version: 0.1.0
appVersion: 0.1.0
