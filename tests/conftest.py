from harness.fixtures import (  # noqa: F401
    _idle_sandboxes,
    _one_real_test_at_a_time,
    apptainer,
    cluster,
    hub_client,
    make_cluster,
    pytest_addoption,
    pytest_collection_modifyitems,
    pytest_configure,
    pytest_runtest_call,
    real_cluster,
    standin,
)
