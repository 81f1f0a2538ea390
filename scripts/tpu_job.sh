#!/usr/bin/env bash
# On one host: tpu_job.sh FOLDER WORD... starts a slowfast command apart from the connection, shows
# its log, and ends with its status. gcloud repeats this when a connection drops, so only the call
# that makes FOLDER starts anything.
set -euo pipefail
export JOB=$1
shift
mkdir -p "$(dirname "$JOB")"

if [[ ! -e $JOB ]]; then
  mkdir "$JOB" && : > "$JOB/log"
  if [[ -s slowfast-token ]]; then export HF_TOKEN_PATH=$PWD/slowfast-token; fi
  setsid bash -c 'flock --nonblock slowfast.lock slowfast-env/bin/slowfast "$@"; echo $? > "$JOB/status"' \
    job "$@" < /dev/null >> "$JOB/log" 2>&1 &
  echo $! > "$JOB/pid"
fi

tail -n +1 -f "$JOB/log" --pid "$(cat "$JOB/pid")"
[[ -s $JOB/status ]] || { echo "the job was killed" >&2 && exit 1; }
exit "$(cat "$JOB/status")"
