FROM %BASE% AS tools
RUN mkdir /tools && echo tool >/tools/tool

FROM %BASE% AS result
WORKDIR /out
RUN --mount=source=src,target=context --mount=source=a.txt,target=/in/a.txt \
    --mount=from=tools,source=/tools,target=/in/tools,rw \
    cp -a context copied && cp /in/a.txt /in/tools/tool . && echo changed >/in/tools/tool \
    && { touch context/new 2>/dev/null || echo read-only >bind; }
RUN --mount=type=cache,target=/out/cache,uid=1000,mode=0700 --mount=type=tmpfs,target=/out/tmp \
    echo cached >cache/file && echo gone >tmp/file && stat -c '%u %a' cache >cache-folder
RUN --mount=type=cache,target=/out/cache,uid=1000,mode=0700 cp cache/file from-cache
RUN --mount=type=secret,id=token,required --mount=type=secret,id=absent \
    --mount=type=secret,id=token,target=/out/token,uid=1000,mode=0440 \
    sha256sum </run/secrets/token >sum && stat -c '%u %a' /run/secrets/token token >modes && ls /run/secrets >names
RUN --mount=from=tools,source=/tools,target=/mnt cp /mnt/tool unchanged; ls -d /in /run/secrets >left 2>/dev/null; true
