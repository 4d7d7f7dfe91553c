# docs/deployment.md says what to put in .env. Then: docker compose up --build --detach
name: backfillwatch

x-environment: &environment
  DATABASE_URL: postgresql://backfillwatch:${POSTGRES_PASSWORD:?set it in .env, to the output of openssl rand -hex 32}@postgres:5432/backfillwatch
  REDIS_URL: redis://redis:6379/0
  # The containers share no folder, so none of them may make up a key of its own.
  BACKFILLWATCH_SECRET_KEY: ${BACKFILLWATCH_SECRET_KEY:?set it in .env, to the output of openssl rand -hex 32}

x-app: &app
  build: .
  init: true
  restart: unless-stopped
  # Any other setting of docs/settings.md goes in this file too.
  env_file:
    - {path: .env, required: false}
  environment: *environment
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-timing: &timing
  interval: 10s
  timeout: 5s
  retries: 3
  start_period: 60s

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    # Enough for web and 16 workers. docs/deployment.md has the sum.
    command: [postgres, -c, max_connections=300]
    shm_size: 256mb
    environment:
      POSTGRES_USER: backfillwatch
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env, to the output of openssl rand -hex 32}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      <<: *timing
      # By TCP: while the image sets the database up, a temporary server answers on the socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=backfillwatch]

  redis:
    image: redis:7
    restart: unless-stopped
    # Messages are only wake-ups, so nothing is saved.
    command: [redis-server, --save, ""]
    tmpfs: [/data]
    healthcheck:
      <<: *timing
      test: [CMD, redis-cli, -e, ping]

  migrate:
    <<: *app
    restart: "no"
    command: [backfillwatch, prepare]
    environment:
      <<: *environment
      BACKFILLWATCH_ADMIN_PASSWORD: ${BACKFILLWATCH_ADMIN_PASSWORD:?set it in .env, to the first password of user admin}
    depends_on:
      postgres: {condition: service_healthy}

  web:
    <<: *app
    command: [gunicorn, --config, "python:dashboard.web", --workers=2, dashboard.wsgi]
    environment:
      <<: *environment
      GUNICORN_CMD_ARGS: --bind=0.0.0.0:${WEB_PORT:-8000}
    ports:
      - ${WEB_ADDRESS:-127.0.0.1}:${WEB_PORT:-8000}:${WEB_PORT:-8000}
    healthcheck:
      <<: *timing
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:${WEB_PORT:-8000}/healthz', trust_env=False).raise_for_status()"]

  # docker compose up --detach --scale worker=3
  worker:
    <<: *app
    command: [celery, --quiet, --app=dashboard.worker, worker, --pool=threads, --concurrency=32,
              --without-gossip, --without-mingle, --without-heartbeat]
    healthcheck:
      <<: *timing
      test: [CMD-SHELL, 'find "$$BACKFILLWATCH_HOME/worker.alive" -mmin -1 | grep -q .']

  beat:
    <<: *app
    command: [celery, --quiet, --app=dashboard.beat, beat]
    healthcheck:
      <<: *timing
      test: [CMD-SHELL, 'find "$$BACKFILLWATCH_HOME/beat.alive" -mmin -1 | grep -q .']

volumes:
  postgres:
