ARG IMAGE=%BASE%
FROM $IMAGE AS Tools
ARG WORD=inherited
ENV SHOWN_NOT=1
RUN mkdir -p /src/private /src/deep && cd /src && echo 1 >one.txt && echo 2 >deep/two.txt && ln one.txt hard \
    && chown app:extra one.txt private && chmod 4750 one.txt && chmod 700 private && mkfifo pipe \
    && ln -s /src/deep/two.txt absolute && ln -s deep folder && ln -s nowhere dangling
ONBUILD RUN echo triggered >/src/trigger

FROM $IMAGE AS unused
RUN exit 1

FROM scratch AS files
WORKDIR /out/scratch
COPY a.txt link ./

FROM tools AS child
RUN echo "$WORD $SHOWN_NOT" >/src/word

FROM $IMAGE AS result
COPY --from=child /src /out/whole
COPY --from=files / /
COPY --from=0 /src/*.txt /src/absolute src/folder /src/*.none /out/some/
COPY --from=tools --chown=app --chmod=640 /src/deep/two.txt /out/renamed
COPY --from=%DATA% /data /out/image/
COPY src /out/context
ENV SHOWN_PATH=${PATH%%:*} SHOWN_TEXT='$5 \$'
RUN cp /etc/passwd /out/passwd
WORKDIR /out

FROM unused
