def show(value, total):
    """Tests replace this."""


class ProgressBar:
    def __init__(self, total):
        self.total = total

    def update_absolute(self, value):
        show(value, self.total)
