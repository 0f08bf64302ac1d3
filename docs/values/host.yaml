# Nodes whose GPU driver is installed on the host, from packages or by NVIDIA's installer.
driverRoot: /
