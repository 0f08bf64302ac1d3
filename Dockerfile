# Any glibc image with Python 3.11 or later and venv. CEL has no wheel for musl.
ARG BASE=docker.io/library/python:3.13-slim

FROM ${BASE} AS build
ARG PIP_INDEX_URL
ARG PIP_CERT
COPY requirements/image.txt /tmp/requirements.txt
RUN python3 -m venv /opt/driver \
 && /opt/driver/bin/pip install --no-cache-dir --no-deps --require-hashes --only-binary=:all: -r /tmp/requirements.txt \
 && /opt/driver/bin/pip uninstall --yes pip setuptools
COPY gpu_core /tmp/source/gpu_core
COPY dra_driver /tmp/source/dra_driver
COPY controller /tmp/source/controller
RUN site=$(/opt/driver/bin/python -c 'import site; print(site.getsitepackages()[0])') \
 && cp -r /tmp/source/* "$site" \
 && /opt/driver/bin/python -m compileall -q "$site/gpu_core" "$site/dra_driver" "$site/controller" \
 && for entry in controller:controller plugin:dra_driver.plugin mps:dra_driver.mps_supervisor; do \
      program="/opt/driver/bin/gpu-dra-${entry%%:*}"; \
      printf '#!/opt/driver/bin/python\nfrom %s.cli import main\nmain()\n' "${entry#*:}" > "$program"; \
      chmod 755 "$program"; \
    done

FROM ${BASE}
COPY --from=build /opt/driver /opt/driver
COPY LICENSE /licenses/LICENSE
# `void` keeps NVIDIA's runtime, where it is the default, from injecting GPUs into our own pods.
ENV PATH=/opt/driver/bin:/usr/local/bin:/usr/bin:/bin NVIDIA_VISIBLE_DEVICES=void
USER 65532:65532
CMD ["gpu-dra-controller"]
