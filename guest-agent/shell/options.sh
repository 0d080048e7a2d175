# shellcheck shell=bash disable=SC2154
# Puts the shell's options back as `command.sh` found them. `extglob` stays on, as functions may have come to need it.

IFS=:
for aenv_option in $SHELLOPTS; do set +o "$aenv_option"; done
for aenv_option in $BASHOPTS; do [[ $aenv_option == extglob ]] || shopt -u "$aenv_option"; done
for aenv_option in ${aenv_was[2]}; do shopt -s "$aenv_option"; done
for aenv_option in ${aenv_was[1]}; do set -o "$aenv_option"; done
unset aenv_option
