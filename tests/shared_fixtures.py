import functools
import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family, ...) is the folder of a two-layer random model of the real class."""
    import transformers

    from random_models import save_tiny

    transformers.logging.disable_progress_bar()
    return functools.cache(lambda family, **options: save_tiny(tmp_path_factory.mktemp(family), family, **options))


@pytest.fixture(scope="session")
def scene_file(tmp_path_factory):
    from scenes import write_scenes

    return write_scenes(tmp_path_factory.mktemp("scenes"), count=24)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("CR3_TEST_DATA"):
        pytest.skip("needs real benchmark files: set CR3_TEST_DATA (docs/changing.md)")
    return Path(os.environ["CR3_TEST_DATA"]).absolute()
