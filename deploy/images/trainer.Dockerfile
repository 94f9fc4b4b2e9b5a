# Adds allsum to a PyTorch, TensorFlow or JAX image with Python 3.10 or later. From the repository's root:
#   scripts/build-wheel
#   docker build -f deploy/images/trainer.Dockerfile --build-arg BASE=YOUR_IMAGE -t trainer dist
ARG BASE
# hadolint ignore=DL3006
FROM ${BASE}
COPY allsum-*manylinux*.whl /tmp/allsum/
# The image's own Python is the one to install into, even where Debian's rules would guard it.
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir --no-index /tmp/allsum/*.whl \
 && rm -r /tmp/allsum \
 && allsum --version
