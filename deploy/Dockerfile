# From the repository's root:
#   docker build -f deploy/Dockerfile -t camels-lake .
#   docker build -f deploy/Dockerfile -t camels-lake:gpu --build-arg EXTRAS="--extra gpu" .
FROM python:3.12-slim AS build
ARG EXTRAS=""
ENV UV_PROJECT_ENVIRONMENT=/opt/venv
RUN pip install --no-cache-dir "uv>=0.14"
WORKDIR /source
COPY pyproject.toml uv.lock README.md LICENSE ./
COPY catalogs catalogs
COPY camels_lake camels_lake
RUN uv sync --locked --no-dev --no-editable --compile-bytecode $EXTRAS

FROM python:3.12-slim
COPY --from=build /opt/venv /opt/venv
RUN useradd --create-home --uid 1000 camels
USER 1000
WORKDIR /home/camels
ENV PATH=/opt/venv/bin:$PATH
CMD ["camels-lake", "--help"]
