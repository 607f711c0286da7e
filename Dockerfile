# The image for `rebec launch --cluster=kubernetes`. CUDA comes in JAX's wheels, and the driver from the node.
#   docker build --tag=REGISTRY/rebec .                        (add --build-arg=EXTRAS=hf,parquet for CPUs)
FROM python:3.12-slim
ARG EXTRAS=cuda,hf,parquet
COPY . /opt/rebec
RUN pip install --no-cache-dir "/opt/rebec[$EXTRAS]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /job
CMD ["rebec", "--help"]
