#!/bin/sh
# Manifests written for TGI name this file. With exec, the launcher is process 1 and gets the signals.
exec text-generation-launcher "$@"
