# AKS, on Ubuntu node pools whose GPU driver AKS installs.
driverRoot: /
