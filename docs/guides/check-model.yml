# Copy this to .github/workflows/. The runner is the machine that the phones are attached to.
name: Model
on:
  pull_request:
    paths: [net.onnx]
  push:
    branches: [main]
    paths: [net.onnx]
permissions:
  contents: read
env:
  # Both are outside the workspace, so that tuning results and photos last.
  FARM_HOME: /var/lib/farm
  PHOTOS: /var/lib/farm-photos
  FARM_CONFIG: /var/lib/farm/devices.yaml
  OPTIONS: --key android --precision int8 --pixels 0..1 --max-size-mb 25
jobs:
  model:
    # A fork's pull request could change these steps, and they run on your own machine.
    if: github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: self-hosted
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with: {lfs: true}
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha || github.event.before }}
          path: before
          lfs: true
      - name: Choose the new weights' precisions on the phone
        if: github.event_name == 'push'
        run: farm tune net.onnx $OPTIONS --calibrate "$PHOTOS/calibration" --trials 0
      - name: Check
        run: >
          farm check net.onnx $OPTIONS --calibrate "$PHOTOS/calibration"
          --baseline before/net.onnx --data "$PHOTOS/validation"
          --min-accuracy 0.9 --max-latency-ms 30
          --markdown check.md --junit check.xml
      - name: Show the verdicts
        if: always() && hashFiles('check.md') != ''
        run: cat check.md >> "$GITHUB_STEP_SUMMARY"
      - name: Build the AAR
        if: github.event_name == 'push'
        run: farm build net.onnx $OPTIONS --calibrate "$PHOTOS/calibration" --aar -o out
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: model
          path: |
            check.xml
            out/model.aar
