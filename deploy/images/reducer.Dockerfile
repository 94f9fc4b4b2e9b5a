# The reducer. From the repository's root:
#   docker build -f deploy/images/reducer.Dockerfile -t allsum-server .
ARG BASE=debian:12-slim

FROM ${BASE} AS build
WORKDIR /src
COPY scripts/packages.sh scripts/
RUN ["bash", "-c", "source scripts/packages.sh && install_packages ${build_packages[@]} dpkg-dev file"]
COPY . .
RUN cmake -S . -B /build -G Ninja -DBUILD_TESTING=OFF -DALLSUM_CUDA=OFF \
 && cmake --build /build --target package --parallel "$(nproc)"

FROM ${BASE}
COPY --from=build /build/allsum_*.deb /tmp/
RUN apt-get update \
 && apt-get install -y --no-install-recommends /tmp/allsum_*.deb \
 && rm -rf /var/lib/apt/lists/* /tmp/allsum_*.deb
USER 65532:65532
EXPOSE 29600 29601
# With no arguments it reads CLUSTER_SPEC, as on Vertex AI. Elsewhere, pass --listen and a token.
ENTRYPOINT ["allsum-server"]
