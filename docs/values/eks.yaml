# EKS, on the accelerated Amazon Linux 2023 images, which have the driver on the host.
driverRoot: /
