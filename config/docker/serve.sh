#!/bin/sh
# Starts the gateway with the admin token that first-start.sh made.
set -eu
COURTESY_ADMIN_TOKEN_SHA256="$(cat "$(dirname "$0")/../../certs/admin-token.sha256")"
export COURTESY_ADMIN_TOKEN_SHA256
exec courtesy serve
