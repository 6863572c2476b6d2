load_from:
  - python_module:
      module_name: pipelines.definitions
      attribute: definitions
      working_directory: .
      location_name: daer
