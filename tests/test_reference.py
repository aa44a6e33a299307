from docs.build_reference import PAGE, reference


def test_the_reference_is_up_to_date():
    assert PAGE.read_text() == reference(), "run python docs/build_reference.py"
