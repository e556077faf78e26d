interface:
  display_name: "Torch Profiler Layer Track"
  short_description: "Layer guides, time breakdowns and run comparisons for traces"
  default_prompt: "Use $torch-profiler-layer-track to add layer guides to my Torch Profiler trace and say where the time goes."
