# Prometheus rules for `vuswitch run --metrics`. The first expects the scrape job to be called vuswitch.
groups:
  - name: vuswitch
    rules:
      - alert: VuswitchDown
        expr: up{job="vuswitch"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The switch at {{ $labels.instance }} does not answer.
      - alert: VuswitchPortFaulted
        expr: vuswitch_port_state{state="faulted"} == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Port {{ $labels.port }} was stopped by a fault. `vuswitch doctor` names the cause.
      - alert: VuswitchDriverNotStarted
        expr: vuswitch_port_state{state="connected"} == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: A VMM is connected to port {{ $labels.port }}, but its guest is paused or has no driver.
      - alert: VuswitchGuestLosesFrames
        expr: sum without (reason) (rate(vuswitch_port_drops_total{reason=~"backlog_.*"}[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The guest of port {{ $labels.port }} takes its frames too slowly, and loses some.
      - alert: VuswitchForgedAddresses
        # A guard's reason has no series before its first drop.
        expr: |
          vuswitch_port_drops_total{reason=~"address_taken|source_not_allowed|ip_not_allowed"} > 0
            unless vuswitch_port_drops_total == vuswitch_port_drops_total offset 10m
        labels: {severity: warning}
        annotations:
          summary: Port {{ $labels.port }} sends from an address that it may not use.
      - alert: VuswitchWorkerSaturated
        expr: rate(vuswitch_worker_seconds_total{activity="busy"}[5m]) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.worker }} is busy all the time. `vuswitch workers add` starts another.
