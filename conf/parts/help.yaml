# @package _global_
hydra:
  help:
    template: |-
      Settings, overridden as key=value or section.key=value (??? marks a required one):

      $CONFIG
      $APP_CONFIG_GROUPS$FLAGS_HELP
