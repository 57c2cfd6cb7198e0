"""What operators are told: the doctor, explanations, health probes and metrics."""
