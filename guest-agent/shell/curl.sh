#!/.aenv/bash -p
# shellcheck shell=bash
url='^(http://)?(\[[0-9A-Fa-f:]+\]|[^]/:@?#[]+)(:([0-9]+))?(/[^#]*)?(#.*)?$'
if [[ $# != 6 || ${*:1:5} != '-s -o /dev/null -w %{http_code}' || ! $6 =~ $url ]]; then
    echo 'curl: the image has no curl, and this stand-in takes only: curl -s -o /dev/null -w %{http_code} http://...' >&2
    exit 2
fi
host=${BASH_REMATCH[2]} port=${BASH_REMATCH[4]:-80} path=${BASH_REMATCH[5]:-/} authority=$host${BASH_REMATCH[3]}
addresses=("${host//[][]/}")
if [[ $host == localhost ]]; then addresses=(127.0.0.1 ::1); fi
for address in "${addresses[@]}"; do
    { exec 3<>"/dev/tcp/$address/$port"; } 2>/dev/null || continue
    printf 'GET %s HTTP/1.1\r\nHost: %s\r\nAccept: */*\r\nConnection: close\r\n\r\n' "$path" "$authority" >&3
    read -r _ code _ <&3 || break
    printf %s "${code%$'\r'}"
    # Closing with the answer unread would reset the connection, which some servers do not survive.
    /.aenv/busybox timeout 5 /.aenv/busybox cat <&3 >/dev/null
    exit 0
done
printf 000
exit 7
