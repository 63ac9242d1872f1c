# docker build --target operator .
# docker build --target trainer [--build-arg TENSORFLOW='tensorflow[and-cuda]'] .
# docker build --target trainer-torch [--build-arg PIP_FIND_LINKS=URL] [--build-arg COMPILER=] .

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

FROM python AS example-data
# The examples' data, so that they run in a cluster with no way out to the internet.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends dataset-fashion-mnist \
    && rm -rf /var/lib/apt/lists/*

FROM example-data AS trainer-torch
# torch.compile needs a C++ compiler and Python's headers, on GPUs too. An empty value leaves both out.
ARG COMPILER=g++
RUN [ -z "$COMPILER" ] || { \
        headers=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))') \
        && apt-get update \
        && apt-get install --yes --no-install-recommends $COMPILER $([ -e "$headers/Python.h" ] || echo python3-dev) \
        && rm -rf /var/lib/apt/lists/*; }
# PyPI's build is for CUDA, and brings 3 GB of NVIDIA's libraries. pip prefers a CPU build that it finds here.
ARG PIP_FIND_LINKS
COPY requirements/pins.txt requirements/common.txt requirements/trainer.txt requirements/torch.txt \
     requirements/torch-examples.txt requirements/storage.txt /requirements/
RUN pip install --compile -c /requirements/pins.txt -r /requirements/common.txt -r /requirements/trainer.txt \
        -r /requirements/torch.txt -r /requirements/torch-examples.txt -r /requirements/storage.txt
# Where GKE mounts the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=wheel /wheel /wheel
RUN pip install --compile --no-deps /wheel/*.whl
COPY examples/torch-cnn/train.py /app/train.py
USER 65532:65532
WORKDIR /home/virtualflow
CMD ["python", "/app/train.py"]

FROM example-data AS trainer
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
