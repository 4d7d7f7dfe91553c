FROM python:3.11-slim-bookworm AS build
RUN pip install --no-cache-dir uv==0.13.15
WORKDIR /source
ENV UV_PROJECT_ENVIRONMENT=/opt/backfillwatch UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
# The dependencies first, so that a change of our own code does not install them again.
COPY pyproject.toml uv.lock ./
RUN uv sync --frozen --no-dev --extra mysql --no-install-project
COPY . .
RUN uv sync --frozen --no-dev --extra mysql --no-editable

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --create-home backfillwatch && install -d -o backfillwatch -m 700 /data
COPY --from=build /opt/backfillwatch /opt/backfillwatch
ENV PATH=/opt/backfillwatch/bin:$PATH BACKFILLWATCH_HOME=/data PYTHONUNBUFFERED=1
USER 10001
WORKDIR /home/backfillwatch
EXPOSE 8000
CMD ["backfillwatch", "up", "--host", "0.0.0.0"]
