FROM %BASE% AS full
RUN mkdir -p /out /usr/share && echo kept >/out/kept && ln -s usr/share /share

FROM scratch AS result
COPY --from=full / /
COPY a.txt /share/
COPY --chown=app <<EOF /out/note
$PATH
EOF
RUN <<EOF
#!/bin/sh
cp /usr/share/a.txt /out/through-a-link
EOF
VOLUME /out/volume
USER app
WORKDIR /out/work
