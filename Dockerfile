# docker build --target operator .
# docker build --target trainer [--build-arg TENSORFLOW='tensorflow[and-cuda]'] .

# Any Debian image with Python 3.11 or later, and its venv module.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS python
RUN python3 -m venv /opt/venv \
    && useradd --uid 65532 --no-log-init --user-group --create-home virtualflow
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1

FROM python AS wheel
WORKDIR /source
COPY . .
RUN pip wheel --no-deps --wheel-dir /wheel .

# pip compiles bytecode as it installs. Without it, a worker that cannot write to the image starts seconds later.
FROM python AS operator
COPY requirements/pins.txt requirements/common.txt requirements/operator.txt /requirements/
RUN pip install --compile -c /requirements/pins.txt -r /requirements/common.txt -r /requirements/operator.txt
COPY --from=wheel /wheel /wheel
RUN pip install --compile --no-deps /wheel/*.whl
USER 65532:65532
ENTRYPOINT ["python", "-m", "virtualflow_operator"]

FROM python AS trainer
# The example's data, so that it runs in a cluster with no way out to the internet.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends dataset-fashion-mnist \
    && rm -rf /var/lib/apt/lists/*
ARG TENSORFLOW=tensorflow-cpu
COPY requirements/pins.txt requirements/common.txt requirements/trainer.txt requirements/keras.txt \
     requirements/storage.txt /requirements/
# TensorFlow 2.21.0 leaves cuSOLVER's wheel out of its search path, and then skips all GPUs.
RUN pip install --compile -c /requirements/pins.txt -r /requirements/common.txt -r /requirements/trainer.txt \
        -r /requirements/keras.txt -r /requirements/storage.txt "$TENSORFLOW" tensorboard \
    && find /opt/venv -path '*/nvidia/cusolver/lib' > /etc/ld.so.conf.d/cusolver.conf \
    && ldconfig
# Where GKE mounts the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=wheel /wheel /wheel
RUN pip install --compile --no-deps /wheel/*.whl
COPY examples/fashion-mnist/train.py /app/train.py
USER 65532:65532
WORKDIR /home/virtualflow
CMD ["python", "/app/train.py"]
