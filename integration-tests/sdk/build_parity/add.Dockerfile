FROM %BASE% AS result
ADD plain.tar a.txt /out/plain/
ADD packed.gz /out/gz
ADD packed.xz /out/xz
ADD packed.bz2 /out/bz2
ADD packed.zst /out/zst
ADD --checksum=sha256:%CHECKSUM% http://trainer.internal:18001/a%20file.txt /out/url/
ADD --chown=app --chmod=755 http://trainer.internal:18001/redirect?/a%20file.txt /out/redirected
