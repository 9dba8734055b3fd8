# This image has never been built. docs/deployment.md says how to run it.
FROM python:3.12-slim

# Triton compiles a small C module when it first uses a GPU. The base image has Python's headers.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

COPY . /src
RUN pip install --no-cache-dir /src

# The home folder holds the store, Triton's cache and the checkpoints.
RUN useradd --create-home kogtune
USER kogtune
VOLUME /home/kogtune
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

EXPOSE 8000
ENTRYPOINT ["kogtune"]
CMD ["serve", "--config", "/etc/kogtune.toml"]
