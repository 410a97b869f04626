"""The CPU's templates that have knobs. One without lies with its operator."""
