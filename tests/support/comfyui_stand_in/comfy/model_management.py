is_cancelled = False
has_fp8 = False


class InterruptProcessingException(Exception):
    pass


def throw_exception_if_processing_interrupted():
    if is_cancelled:
        raise InterruptProcessingException


def supports_fp8_compute(device):
    return has_fp8
