{{- /* Here rather than in crds/, which Helm never upgrades. They are kept on removal. */}}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
---
{{ $.Files.Get $path }}
{{- end }}
