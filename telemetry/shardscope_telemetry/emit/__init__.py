"""What any process calls to record things: events, stage clocks and its exporter."""
