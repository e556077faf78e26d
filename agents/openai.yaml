interface:
  display_name: "Torch Profiler Layer Track"
  short_description: "Verified layer guides and tidy GPU lanes in Perfetto"
  default_prompt: "Use $torch-profiler-layer-track to add layer guides to my Torch Profiler trace and compact its GPU streams."
