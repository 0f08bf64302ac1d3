"""What differs between releases of Kubernetes. These tests run on the packaged and the newest."""
