"""One model on several devices. Rank 0 schedules and samples, and the others follow its orders."""
