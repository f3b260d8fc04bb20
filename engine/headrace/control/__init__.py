"""Operations on a running engine."""
