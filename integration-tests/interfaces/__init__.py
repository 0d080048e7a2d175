"""Times the finished features through each interface that users call, beside a floor for each."""
