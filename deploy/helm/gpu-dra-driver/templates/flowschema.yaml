# Otherwise the lease's renewals queue behind the controller's own writes, and a burst of pods
# could cost the leader its term. Kubernetes' own schema covers only accounts in kube-system.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  {{- include "gpu.clusterMetadata" (list $ "lease") | nindent 2 }}
spec:
  priorityLevelConfiguration: {name: leader-election}
  matchingPrecedence: 200
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: {{ include "gpu.fullname" . }}-controller, namespace: {{ .Release.Namespace | quote }}}
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          verbs: [get, create, patch]
          namespaces: [{{ .Release.Namespace | quote }}]
