#!/usr/bin/env bash
# Runs one slowfast command on every host of a Cloud TPU slice, which is made if it does not exist.
#
#   TPU_NAME=sampler TPU_ZONE=us-east5-b TPU_TYPE=v6e-16 scripts/launch_tpu.sh generate \
#     --model GSAI-ML/LLaDA-8B-Instruct --input gs://BUCKET/in.jsonl --output gs://BUCKET/out.jsonl --resume
#
# TPU_SPOT=1 asks for Spot capacity. The slice is not deleted afterwards, and costs money until it is.
# The job goes on if this script or its connection ends.
set -euo pipefail
: "${TPU_NAME:?name the slice}" "${TPU_ZONE:?name its zone}" "${TPU_TYPE:?such as v6e-16}"
: "${1:?give a slowfast command, such as generate}"

case $TPU_TYPE in
  v6e-*) runtime=v2-alpha-tpuv6e ;;
  v5p-*) runtime=v2-alpha-tpuv5 ;;
  v5litepod-*) runtime=v2-alpha-tpuv5-lite ;;
  *) runtime=tpu-ubuntu2204-base ;;
esac

case ${TPU_SPOT:-0} in
  1 | true | yes) spot=--spot ;;
  0 | false | no) spot= ;;
  *) echo "TPU_SPOT must be 1 or 0" >&2 && exit 2 ;;
esac

tpu() { gcloud compute tpus tpu-vm "$@" --zone="$TPU_ZONE"; }

if ! tpu describe "$TPU_NAME" >/dev/null 2>&1; then
  tpu create "$TPU_NAME" --accelerator-type="$TPU_TYPE" --version="$runtime" $spot \
    --scopes=https://www.googleapis.com/auth/cloud-platform
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
tar -C "$(dirname "$0")/.." --exclude=__pycache__ -czf "$scratch/slowfast.tar.gz" \
  jax_slowfast convert configs scripts/tpu_job.sh pyproject.toml README.md LICENSE

# The hub's token goes as a private file, since command lines show in logs and process lists.
login=${HF_TOKEN_PATH:-${HF_HOME:-${HOME:-}/.cache/huggingface}/token}
(
  umask 077
  set +x
  if [[ ${HF_TOKEN:-} ]]; then printf %s "$HF_TOKEN"; elif [[ -f $login ]]; then cat "$login"; fi \
    > "$scratch/slowfast-token"
)
tpu scp "$scratch/slowfast.tar.gz" "$scratch/slowfast-token" "$TPU_NAME": --worker=all

# The images' own Python is older than 3.11, so uv brings one.
tpu ssh "$TPU_NAME" --worker=all --command='set -e
  chmod 600 slowfast-token
  flock --nonblock slowfast.lock true || { echo "a job is running: see slowfast-jobs/" >&2; exit 2; }
  rm -rf slowfast-source && mkdir slowfast-source && tar -C slowfast-source -xzf slowfast.tar.gz
  python3 -m pip install --quiet --user uv
  python3 -m uv venv --quiet --allow-existing --python 3.11 slowfast-env
  python3 -m uv pip install --quiet --python slowfast-env --editable "./slowfast-source[tpu,eval]"'

job=slowfast-jobs/$(date -u +%Y%m%d-%H%M%S)-$$
echo "The job's log is $job/log on each host." >&2
echo "When you are done: gcloud compute tpus tpu-vm delete $TPU_NAME --zone=$TPU_ZONE" >&2
tpu ssh "$TPU_NAME" --worker=all \
  --command="bash slowfast-source/scripts/tpu_job.sh $job $(printf '%q ' "$@")--distributed"
