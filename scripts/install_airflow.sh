#!/usr/bin/env bash
# Installs a release of Airflow for the live tests, with its dependencies as of a day.
# Any further arguments are packages to add.
set -euo pipefail
uv=$1 venv=$2 release=$3 day=$4

packages=("apache-airflow[postgres]==$release")
if [[ $release == 3.4.* ]]; then
  # Only its core is published. The providers ask for the meta-package, which would bring 3.3 back.
  override=$(mktemp)
  trap 'rm "$override"' EXIT
  echo 'apache-airflow ; sys_platform == "never"' >"$override"
  packages=(--override "$override" "apache-airflow-core==$release" psycopg2-binary 'psycopg[binary]' asyncpg)
fi
"$uv" venv --quiet --allow-existing --python 3.11 "$venv"
"$uv" pip install --quiet --compile-bytecode --python "$venv" --exclude-newer "$day" \
  "${packages[@]}" apache-airflow-providers-git "${@:5}"
