"""The Django application that we and Procrastinate both run."""
