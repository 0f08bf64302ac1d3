# A namespace joins a team by its label. No budget has to be edited for a new one.
apiVersion: v1
kind: Namespace
metadata: {name: vision-lab, labels: {team: vision}}
---
apiVersion: v1
kind: Namespace
metadata: {name: speech-lab, labels: {team: speech}}
---
apiVersion: v1
kind: Namespace
metadata: {name: search-prod, labels: {team: search}}
