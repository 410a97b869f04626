from farm.coordinator.quarantine import FaultHistory, after_fault, after_success, retry_seconds


def test_three_faults_in_a_row_quarantine():
    history = after_fault(after_fault(FaultHistory(), "a", 0), "b", 1)
    assert not history.is_quarantined(1)
    assert not after_fault(after_success(history, 2), "c", 3).is_quarantined(3)
    assert after_fault(history, "c", 3).is_quarantined(3)


def test_quarantines_double_up_to_half_an_hour_and_ignore_late_reports():
    history, lengths = FaultHistory(faults=2), []
    for _ in range(8):
        now = history.until
        history = after_fault(history, "lost", now)
        assert after_fault(history, "late", now) == after_success(history, now) == history
        lengths.append(history.until - now)
    assert lengths == [30, 60, 120, 240, 480, 960, 1800, 1800]


def test_retries_back_off():
    assert [retry_seconds(count) for count in (1, 2, 3, 6, 10**6)] == [1, 2, 4, 20, 20]
